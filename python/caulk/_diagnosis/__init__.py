"""From the ledger's trends to findings: a verdict, a holder and a line to change.

diagnoser   asks for a search when there is something to explain, and gathers the findings
trends      `leak`, `growing` and `filling`, for blocks
judging     the verdict of one holder of those
climbs      lines whose blocks multiply without growing old
leftovers   `held` and `garbage`
heap        autograd nodes and Python objects, which no allocator hook sees
gauge       when those are worth a search
hoards      the holder of much of a memory that runs out before there is any trend
structures  Python objects by variable, for DataLoader workers
remains     what a test that ran once has left behind
reading     what the source says of a holder: its `bounds` and its `fixes`
spots       a piece of source that a fix points at
flow        when a piece of source runs
uses        where the source touches a holder
indirect    stores that do not spell the holder
source      the user's files, parsed
texts       their text as it was when the job loaded them
"""

from caulk._diagnosis.diagnoser import Diagnoser

__all__ = ["Diagnoser"]
