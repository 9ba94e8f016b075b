"""Compares graphrecord's speed and memory with peers. Run `python -m tools.benchmark` (Linux).

Each module in `sections` measures one interface against its goals. To add a graph shape, add an
entry to `workloads`. To add a peer, add a module to `contenders` and an entry to `cases.CASES`.
"""
