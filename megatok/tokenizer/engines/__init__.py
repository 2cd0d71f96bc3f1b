"""Libraries that encode faster than the references, and the guards that keep them exact."""
