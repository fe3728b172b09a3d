"""Models that are Python code: functions, and PyTorch's modules and programs.

`modules`, `programs` and `export` need PyTorch, so they are imported only for a model that does.
"""
