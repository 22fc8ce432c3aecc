"""Reports as plain values, and the ways to read and print them. Nothing here imports torch."""
