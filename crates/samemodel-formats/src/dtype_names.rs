//! The names that PyTorch, and after it ml_dtypes, give to dtypes.

use samemodel_tensor::model::Dtype;

/// A dtype by its name in Python, such as `torch.float32`.
pub fn dtype_named(name: &str) -> Option<Dtype> {
    Some(match name.strip_prefix("torch.")? {
        "bool" => Dtype::Bool,
        "uint8" => Dtype::U8,
        "uint16" => Dtype::U16,
        "uint32" => Dtype::U32,
        "uint64" => Dtype::U64,
        "int8" => Dtype::I8,
        "int16" => Dtype::I16,
        "int32" => Dtype::I32,
        "int64" => Dtype::I64,
        "float16" => Dtype::F16,
        "bfloat16" => Dtype::Bf16,
        "float32" => Dtype::F32,
        "float64" => Dtype::F64,
        "float8_e4m3fn" => Dtype::F8E4m3,
        "float8_e4m3fnuz" => Dtype::F8E4m3Uz,
        "float8_e5m2" => Dtype::F8E5m2,
        "float8_e5m2fnuz" => Dtype::F8E5m2Uz,
        "float8_e5m3fnu" => Dtype::F8E5m3,
        "float8_e8m0fnu" => Dtype::F8E8m0,
        "float4_e2m1fn_x2" => Dtype::F4Pairs,
        "complex32" => Dtype::C32,
        "bcomplex32" => Dtype::Bc32,
        "complex64" => Dtype::C64,
        "complex128" => Dtype::C128,
        "bits8" => Dtype::Bits8,
        "bits16" => Dtype::Bits16,
        "bits1x8" => Dtype::Bits1x8,
        "bits2x4" => Dtype::Bits2x4,
        "bits4x2" => Dtype::Bits4x2,
        _ => return None,
    })
}
