"""Writing a dataset folder, and planning it again whenever its inputs change."""
