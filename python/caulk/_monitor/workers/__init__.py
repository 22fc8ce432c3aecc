"""The memory of DataLoader workers, which no hook in the main process can see."""
