"""Changes to an env's physics: what a shift is, what each kind does, and applying them."""
