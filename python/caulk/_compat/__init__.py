"""Puts caulk beneath PyTorch, and keeps PyTorch's own memory tools working on top of it."""
