//! Sleep, weight updates and adapters. Each call blocks until it has had its turn among the requests.

use std::ffi::CStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use crate::engine::Engine;
use crate::error::{Error, Result, c_string, check};
use crate::ffi;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(i32)]
pub enum Memory {
    Weights = ffi::WARPLOOM_MEMORY_WEIGHTS,
    KvCache = ffi::WARPLOOM_MEMORY_KV_CACHE,
    All = ffi::WARPLOOM_MEMORY_WEIGHTS | ffi::WARPLOOM_MEMORY_KV_CACHE,
}

/// What becomes of earlier requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unfinished {
    #[default]
    Finish,
    Cancel,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dtype {
    BFloat16,
    Float16,
    Float32,
    Float8E4m3,
    U8,
}

/// Dense and row-major, by its name in a checkpoint.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a> {
    pub name: &'a str,
    pub dtype: Dtype,
    pub shape: &'a [u64],
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Weights<'a> {
    /// The folder that was loaded last.
    Reload,
    Folder(&'a Path),
    /// Any of the model's.
    Tensors(&'a [Tensor<'a>]),
}

#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Update {
    /// By default, the number of updates so far.
    pub version: Option<String>,
    /// Requests are refused until an update without this.
    pub more_follow: bool,
    pub unfinished: Unfinished,
}

impl Tensor<'_> {
    /// It borrows from `self` and `name`.
    fn raw(&self, name: &CStr) -> Result<ffi::warploom_tensor> {
        let (dtype, size) = match self.dtype {
            Dtype::BFloat16 => (c"BF16", 2),
            Dtype::Float16 => (c"F16", 2),
            Dtype::Float32 => (c"F32", 4),
            Dtype::Float8E4m3 => (c"F8_E4M3", 1),
            Dtype::U8 => (c"U8", 1),
        };
        let bytes = self
            .shape
            .iter()
            .try_fold(size, |a: u64, &b| a.checked_mul(b));
        if bytes != Some(self.bytes.len() as u64) {
            return Err(Error::invalid(
                self.name,
                "has bytes that do not fit its shape",
            ));
        }
        Ok(ffi::warploom_tensor {
            name: name.as_ptr(),
            dtype: dtype.as_ptr(),
            shape: self.shape.as_ptr(),
            dimensions: self.shape.len(),
            data: self.bytes.as_ptr().cast(),
            gpu: -1,
        })
    }
}

impl Engine {
    /// Needs `enable_sleep_mode`. Level 1 keeps the weights in host memory, and level 2 drops them.
    pub fn sleep(&self, level: u8, memory: Memory, unfinished: Unfinished) -> Result<()> {
        let cancel = unfinished == Unfinished::Cancel;
        // SAFETY: the engine is open.
        unsafe {
            check(ffi::warploom_engine_sleep(
                self.raw(),
                level.into(),
                memory as i32,
                cancel,
            ))
        }
    }

    pub fn wake(&self, memory: Memory) -> Result<()> {
        // SAFETY: the engine is open.
        unsafe { check(ffi::warploom_engine_wake(self.raw(), memory as i32)) }
    }

    pub fn is_sleeping(&self) -> Result<bool> {
        let mut tags = 0;
        // SAFETY: the engine is open.
        unsafe { check(ffi::warploom_engine_get_sleeping(self.raw(), &mut tags))? };
        Ok(tags != 0)
    }

    /// After [`crate::ErrorKind::InvalidArgument`] nothing has changed.
    pub fn update_weights(&self, weights: Weights, update: &Update) -> Result<()> {
        let (folder, given) = match weights {
            Weights::Reload => (None, None),
            Weights::Folder(path) => (Some(c_string("folder", path.as_os_str().as_bytes())?), None),
            Weights::Tensors(tensors) => (None, Some(tensors)),
        };
        let each = || given.unwrap_or_default().iter();
        let names: Vec<_> = each()
            .map(|it| c_string("name", it.name))
            .collect::<Result<_>>()?;
        let tensors: Vec<_> = each()
            .zip(&names)
            .map(|(it, name)| it.raw(name))
            .collect::<Result<_>>()?;
        let version = update
            .version
            .as_ref()
            .map(|it| c_string("version", it))
            .transpose()?;
        let raw = ffi::warploom_update {
            struct_size: size_of::<ffi::warploom_update>(),
            folder: folder.as_deref().map_or(ptr::null(), CStr::as_ptr),
            tensors: given.map_or(ptr::null(), |_| tensors.as_ptr()),
            tensor_count: tensors.len(),
            version: version.as_deref().map_or(ptr::null(), CStr::as_ptr),
            more_follow: update.more_follow,
            cancel: update.unfinished == Unfinished::Cancel,
        };
        // SAFETY: all that `raw` points to outlives the call, and each tensor has its shape's bytes.
        unsafe { check(ffi::warploom_engine_update_weights(self.raw(), &raw)) }
    }

    pub fn reset_prefix_cache(&self) -> Result<()> {
        // SAFETY: the engine is open.
        unsafe { check(ffi::warploom_engine_reset_prefix_cache(self.raw())) }
    }

    /// A LoRA adapter as PEFT saves it, for [`crate::Request::adapter`].
    pub fn load_adapter(&self, name: &str, folder: impl AsRef<Path>) -> Result<()> {
        let name = c_string("name", name)?;
        let folder = c_string("folder", folder.as_ref().as_os_str().as_bytes())?;
        // SAFETY: both strings outlive the call.
        unsafe {
            check(ffi::warploom_engine_load_adapter(
                self.raw(),
                name.as_ptr(),
                folder.as_ptr(),
            ))
        }
    }

    pub fn unload_adapter(&self, name: &str) -> Result<()> {
        let name = c_string("name", name)?;
        // SAFETY: the string outlives the call.
        unsafe {
            check(ffi::warploom_engine_unload_adapter(
                self.raw(),
                name.as_ptr(),
            ))
        }
    }
}
