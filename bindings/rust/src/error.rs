use std::ffi::CString;
use std::fmt;

use crate::ffi;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A bad model, option or request. Nothing else suffers.
    InvalidArgument,
    ShutDown,
    OutOfMemory,
    /// The machine or the engine failed.
    Internal,
    /// For now: it is asleep, or lacks weights or memory.
    Unavailable,
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// The option or the request's field that is at fault, or "".
    pub field: String,
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl Error {
    pub(crate) fn internal(message: String) -> Self {
        Self {
            kind: ErrorKind::Internal,
            message,
            field: String::new(),
        }
    }

    pub(crate) fn invalid(field: &str, fault: &str) -> Self {
        let message = format!("{field} {fault}");
        Self {
            kind: ErrorKind::InvalidArgument,
            message,
            field: field.into(),
        }
    }

    /// # Safety
    /// `raw` is a live error.
    pub(crate) unsafe fn copy(raw: *const ffi::warploom_error) -> Self {
        unsafe {
            Self {
                kind: match ffi::warploom_error_code(raw) {
                    ffi::WARPLOOM_ERROR_INVALID_ARGUMENT => ErrorKind::InvalidArgument,
                    ffi::WARPLOOM_ERROR_SHUT_DOWN => ErrorKind::ShutDown,
                    ffi::WARPLOOM_ERROR_OUT_OF_MEMORY => ErrorKind::OutOfMemory,
                    ffi::WARPLOOM_ERROR_UNAVAILABLE => ErrorKind::Unavailable,
                    _ => ErrorKind::Internal,
                },
                message: ffi::string(ffi::warploom_error_message(raw)),
                field: ffi::string(ffi::warploom_error_field(raw)),
            }
        }
    }
}

/// # Safety
/// `raw` is what a call has just returned. This frees it.
pub(crate) unsafe fn check(raw: *mut ffi::warploom_error) -> Result<()> {
    if raw.is_null() {
        return Ok(());
    }
    unsafe {
        let error = Error::copy(raw);
        ffi::warploom_error_free(raw);
        Err(error)
    }
}

pub(crate) fn c_string(field: &str, text: impl AsRef<[u8]>) -> Result<CString> {
    CString::new(text.as_ref()).map_err(|_| Error::invalid(field, "must not hold a NUL character"))
}

/// `value` as the C API's signed type, or `default` without one.
pub(crate) fn signed<U, S>(field: &str, value: Option<U>, default: S) -> Result<S>
where
    U: TryInto<S> + fmt::Display + Copy,
{
    value.map_or(Ok(default), |value| {
        value
            .try_into()
            .map_err(|_| Error::invalid(field, &format!("is too large: {value}")))
    })
}
