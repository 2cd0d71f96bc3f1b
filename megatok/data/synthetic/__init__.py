"""The seven synthetic tasks, as numpy arrays. `megatok.recipes.synthetic` is their public face."""
