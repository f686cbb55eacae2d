"""The TorchFunctionMode of a run, which sees what the dispatcher cannot."""
