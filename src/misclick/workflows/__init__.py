"""The public jobs that read inputs, run an analysis and write its outputs."""
