"""The interfaces that follow those of Mirage: kernel graphs, block graphs and PersistentKernel."""
