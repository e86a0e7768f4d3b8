//! The crates that Warploom uses, as C functions. `../bridge.h` declares and documents them, and
//! states the one rule that makes them safe: every pointer is valid for the call.

mod grammar;
mod hub;
mod template;
mod tokenizer;

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind, set_hook};
use std::sync::Once;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Borrowed elements.
#[repr(C)]
#[derive(Clone, Copy)]
struct Slice<T> {
    data: *const T,
    size: usize,
}

type Bytes = Slice<u8>;

impl<T> Slice<T> {
    fn new(items: &[T]) -> Self {
        Self {
            data: items.as_ptr(),
            size: items.len(),
        }
    }

    fn get(&self) -> &[T] {
        if self.size == 0 {
            return &[]; // C++ may pass a null pointer.
        }
        unsafe { std::slice::from_raw_parts(self.data, self.size) }
    }
}

impl Bytes {
    fn text(&self) -> Result<&str> {
        Ok(std::str::from_utf8(self.get())?)
    }
}

/// Takes a function's result, or its error message, to the other side.
#[repr(C)]
#[derive(Clone, Copy)]
struct Output {
    context: *mut c_void,
    write: extern "C" fn(*mut c_void, Bytes),
}

impl Output {
    fn put(self, bytes: impl AsRef<[u8]>) {
        (self.write)(self.context, Bytes::new(bytes.as_ref()));
    }
}

/// Runs `body`, and writes its result, its error or its panic to `out`. True for a result.
fn guard<T: AsRef<[u8]>>(out: Output, body: impl FnOnce() -> Result<T>) -> bool {
    // The default hook prints, which a library may not. A Rust host has a `std` of its own.
    static QUIET: Once = Once::new();
    QUIET.call_once(|| set_hook(Box::new(|_| {})));
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(result)) => {
            out.put(result);
            return true;
        }
        Ok(Err(error)) => out.put(error.to_string()),
        Err(panic) => {
            let formatted = panic.downcast_ref::<String>().map(String::as_str);
            let literal = panic.downcast_ref::<&str>().copied();
            out.put(formatted.or(literal).unwrap_or("panic"));
        }
    }
    false
}

#[unsafe(no_mangle)]
extern "C" fn wl_utf8_lossy(bytes: Bytes, out: Output) -> bool {
    guard(
        out,
        || Ok(String::from_utf8_lossy(bytes.get()).into_owned()),
    )
}
