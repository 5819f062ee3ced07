//! Which functions exist, their arguments, and which are hot.
