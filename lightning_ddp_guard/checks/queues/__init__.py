"""Queues, memory banks and other state that gradients do not carry."""
