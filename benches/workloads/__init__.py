"""Jobs whose allocations were recorded as traces, and the generator of synthetic ones."""
