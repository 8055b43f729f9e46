"""A model of the cycles that a compiled AMD kernel's main loop takes on one compute unit.

Every resident wave runs the loop's steady path, in order, against the pipes that they share. It is
a model, not a measurement: it has no caches, bank conflicts, limit on bandwidth, prologue or clock.
`docs/performance.md` says how far it can be trusted.
"""
