"""An agent's answer: how its model is asked for it, and how it is read and checked."""
