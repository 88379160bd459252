"""The data model, its readers and the run store."""
