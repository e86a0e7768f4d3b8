use std::ffi::{c_char, c_void};
use std::panic::catch_unwind;

use crate::ffi;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
#[repr(i32)]
pub enum LogLevel {
    Info = ffi::WARPLOOM_LOG_INFO,
    Warning = ffi::WARPLOOM_LOG_WARNING,
    Error = ffi::WARPLOOM_LOG_ERROR,
}

type Logger = fn(LogLevel, &str);

/// Sends all engines' lines from level `least` up to `logger`, which must not call this crate.
/// Until then they are dropped.
pub fn set_logger(least: LogLevel, logger: fn(LogLevel, &str)) {
    // SAFETY: `forward` gets back the function that it is given here.
    unsafe { ffi::warploom_set_log_callback(Some(forward), logger as *mut c_void, least as i32) }
}

unsafe extern "C" fn forward(logger: *mut c_void, level: i32, line: *const c_char) {
    let logger = unsafe { std::mem::transmute::<*mut c_void, Logger>(logger) };
    let line = unsafe { ffi::string(line) };
    let level = match level {
        ..=ffi::WARPLOOM_LOG_INFO => LogLevel::Info,
        ffi::WARPLOOM_LOG_WARNING => LogLevel::Warning,
        _ => LogLevel::Error,
    };
    catch_unwind(|| logger(level, &line)).ok();
}
