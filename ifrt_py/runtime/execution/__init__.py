"""The one owner of an execution: its state, its dispatch, its stream and its times."""
