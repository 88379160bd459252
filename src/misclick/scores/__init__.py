"""The uncertainty methods, one file a family. Higher always means riskier."""
