//! The words of PyTorch's profiler, in both directions.

/// PyTorch's name for a type, RCCL's, and its size in bytes.
pub(crate) const DATATYPES: [(&str, &str, u64); 15] = [
    ("Char", "int8", 1),
    ("Byte", "uint8", 1),
    ("Bool", "bool", 1),
    ("Short", "int16", 2),
    ("Int", "int32", 4),
    ("UInt32", "uint32", 4),
    ("Long", "int64", 8),
    ("UInt64", "uint64", 8),
    ("Half", "float16", 2),
    ("Float", "float32", 4),
    ("Double", "float64", 8),
    ("BFloat16", "bfloat16", 2),
    ("Float8_e4m3fn", "float8e4m3", 1),
    ("Float8_e5m2", "float8e5m2", 1),
    ("Float8_e4m3fnuz", "float8e4m3fnuz", 1),
];
