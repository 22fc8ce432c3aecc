"""What a job would need under caulk, from a trace or a PyTorch memory snapshot.

text        the answer as people read it
estimate    from a file to an answer for each device
unpickling  opening a pickle without running it
snapshot    from a snapshot to a trace
"""
