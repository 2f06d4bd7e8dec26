"""The stateless primitives. docs/internals/architecture.md says what each of their files is for."""
