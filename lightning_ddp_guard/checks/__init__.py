"""One package a family of rules.

In each, `rules` documents them and words their findings, and `judges` holds the records and the pure functions on
them; neither imports torch. Where the wording is long, `findings` has it. The other modules observe and
repair, and `family` lists those.
"""
