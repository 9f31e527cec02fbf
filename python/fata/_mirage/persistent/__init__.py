"""Mirage's PersistentKernel: a decoder that is built layer by layer, and loops on the device."""
