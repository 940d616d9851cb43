//! Tensors into and out of ONNX Runtime.

use half::{bf16, f16};
use ort::value::{DynValue, TensorElementType, ValueType};
use samemodel_base::fault::{Code, Fault, Result};
use samemodel_tensor::model::{Dtype, Tensor};

use crate::runners::values;

macro_rules! exchange {
    ($($ours:ident $theirs:ident $decode:expr, $encode:expr;)*) => {
        pub fn to_engine(name: &str, tensor: &Tensor) -> Result<DynValue> {
            let shape: Vec<_> = tensor.shape().iter().map(|&size| size as i64).collect();
            let bytes = values::bytes(name, tensor)?;
            match tensor.dtype {
                $(Dtype::$ours => filled(shape, values::decode(&bytes, $decode)),)*
                other => return Err(Fault::unsupported(name, format_args!("an input of {other} cannot be fed."))),
            }
            .map_err(refused)
        }

        pub fn from_engine(value: &DynValue) -> Result<Tensor> {
            let ValueType::Tensor { ty, shape, .. } = value.dtype() else {
                return Ok(Tensor::unread("it is a sequence, a map or an optional value"));
            };
            let shape: Vec<_> = shape.iter().map(|&size| size as u64).collect();
            match ty {
                $(TensorElementType::$theirs => {
                    let (_, elements) = value.try_extract_tensor().map_err(refused)?;
                    values::tensor(Dtype::$ours, &shape, values::encode(elements, $encode))
                })*
                other => Ok(Tensor::unread(format!("its type, {other}, is not taken from ONNX Runtime"))),
            }
        }
    };
}

exchange! {
    Bool Bool |[byte]: [u8; 1]| byte != 0, |flag: bool| [u8::from(flag)];
    U8 Uint8 u8::from_le_bytes, u8::to_le_bytes;
    U16 Uint16 u16::from_le_bytes, u16::to_le_bytes;
    U32 Uint32 u32::from_le_bytes, u32::to_le_bytes;
    U64 Uint64 u64::from_le_bytes, u64::to_le_bytes;
    I8 Int8 i8::from_le_bytes, i8::to_le_bytes;
    I16 Int16 i16::from_le_bytes, i16::to_le_bytes;
    I32 Int32 i32::from_le_bytes, i32::to_le_bytes;
    I64 Int64 i64::from_le_bytes, i64::to_le_bytes;
    F16 Float16 f16::from_le_bytes, f16::to_le_bytes;
    Bf16 Bfloat16 bf16::from_le_bytes, bf16::to_le_bytes;
    F32 Float32 f32::from_le_bytes, f32::to_le_bytes;
    F64 Float64 f64::from_le_bytes, f64::to_le_bytes;
}

/// `from_array` refuses an axis of size 0, which an empty cache of keys and values has.
fn filled<T>(shape: Vec<i64>, elements: Vec<T>) -> ort::Result<DynValue>
where
    T: ort::value::PrimitiveTensorElementType + std::fmt::Debug + Clone + 'static,
{
    let tensor = if elements.is_empty() {
        ort::value::Tensor::<T>::new(&ort::memory::Allocator::default(), shape)
    } else {
        ort::value::Tensor::from_array((shape, elements))
    };
    Ok(tensor?.into_dyn())
}

fn refused(error: ort::Error) -> Fault {
    Fault::error(Code::EngineLimit, format!("A tensor cannot pass to or from ONNX Runtime: {}", error.message()))
}
