"""Models that are Python code: functions, and PyTorch's modules and programs.

The files that import PyTorch are themselves imported only for a model that needs it.
"""
