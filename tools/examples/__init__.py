"""End-to-end protein training examples. Run from the checkout: python -m tools.examples.NAME."""
