"""The providers that come with InfiniOps, one module for each library."""
