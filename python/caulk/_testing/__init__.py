"""Fails a user's test that leaks or passes a memory limit.

plugin  the pytest marker. pytest loads it in every session, so it imports nothing until one is used
check   `caulk.check`: hears the block of code, and gives the verdict
rounds  the block's repeats, which are judged as a job's epochs are
peaks   the most that the block had live, and on which lines
"""
