"""The commands: arguments in, one public call, output."""
