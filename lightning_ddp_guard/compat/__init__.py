"""Both Lightning namespaces, and every private Lightning or torch name, behind plain questions."""
