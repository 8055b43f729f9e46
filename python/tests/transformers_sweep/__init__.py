"""A tiny random model of any model type, inputs for it, and its comparison with eager."""
