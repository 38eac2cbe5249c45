"""The modules that ship with the runtime. Each is a package, loaded by name, that exports `MODULE`."""
