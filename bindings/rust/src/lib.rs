//! The Warploom LLM inference engine as a library.
//!
//! [`Engine::generate`] gives one request's events as a [`Reply`], an async stream that can also
//! block. [`Engine::submit`] and [`Engine::pull`] give many requests' events through one queue.
//!
//! # Building
//!
//! The crate links `libwarploom.so` from the first of these:
//!
//! 1. The SDK in the folder `WARPLOOM_SDK`.
//! 2. The SDK that `pkg-config` knows.
//! 3. The engine's sources, which it builds with CMake. That takes many minutes the first time,
//!    and has GPU kernels only if `WARPLOOM_CUDA_ROOT` names the folder that holds `bin/nvcc`.
//!
//! # Running
//!
//! `cargo run` and `cargo test` find the library. For your program to find it without Cargo, set
//! `LD_LIBRARY_PATH`, or put this into the `main` of your own `build.rs`:
//!
//! ```text
//! let folder = std::env::var("DEP_WARPLOOM_LIB_DIR").unwrap();
//! println!("cargo::rustc-link-arg=-Wl,-rpath,$ORIGIN:{folder}");
//! ```
//!
//! With `$ORIGIN`, you can ship that folder's `libwarploom.so.0` beside the program.

mod engine;
mod error;
mod event;
mod ffi;
mod handle;
mod inbox;
mod log;
mod mask;
mod reply;
mod request;
mod upkeep;

pub use engine::{Engine, Info, Options, Stats};
pub use error::{Error, ErrorKind, Result};
pub use event::{Event, Finish, RequestId, TokenScore, ToolCall};
pub use log::{LogLevel, set_logger};
pub use mask::{Mask, Masker};
pub use reply::Reply;
pub use request::{Format, Request};
pub use upkeep::{Dtype, Memory, Tensor, Unfinished, Update, Weights};
