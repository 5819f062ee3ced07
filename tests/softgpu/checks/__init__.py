"""Checks of the software GPU and its workloads against each other, a module for each part."""
