"""Host memory as the kernel and the C library see it, for this process and its children."""
