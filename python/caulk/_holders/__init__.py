"""The search for holders: which variable keeps a block, an autograd graph or a mass of objects alive.

A search runs none of the user's code, collects no garbage and keeps no reference. All that it returns is
plain values (`values`). Inside it, nothing may form a reference cycle, which would keep the job's objects
alive until the next collection.

    search     one search, stage by stage
    claims     which tensor or array accounts for which block
    graphs     the walk through autograd nodes
    grouping   from claims to holders
    census     which containers are large, and which have grown
    naming     an edge of the heap as the user would write it
    stillness  keeping backward passes out meanwhile
    roots      where paths begin
    links      the paths that the library's walk found
    objects    safe ways to look at the job's objects
    tensors    the same for tensors and arrays
"""
