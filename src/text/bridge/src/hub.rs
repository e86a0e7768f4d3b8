use crate::{Bytes, Output, guard};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};
use std::ffi::c_void;
use std::sync::{Arc, Mutex};

#[repr(C)]
struct Progress {
    context: *mut c_void,
    report: extern "C" fn(*mut c_void, done_bytes: u64, total_bytes: u64),
}

// The caller accepts calls from any thread.
unsafe impl Send for Progress {}

/// Lets one call through at a time, and none once it is emptied.
struct Reporter(Mutex<Option<Progress>>);

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        if let ProgressEvent::Download(DownloadEvent::Progress { files }) = event
            && let Ok(Some(progress)) = self.0.lock().as_deref()
        {
            for file in files {
                (progress.report)(progress.context, file.bytes_completed, file.total_bytes);
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn wl_hub_cache(out: Output) -> bool {
    guard(out, || {
        let folder = hf_hub::resolve_cache_dir();
        Ok(folder.into_os_string().into_encoded_bytes())
    })
}

#[unsafe(no_mangle)]
extern "C" fn wl_hub_new(handle: &mut *mut HFClientSync, out: Output) -> bool {
    guard(out, || {
        *handle = Box::into_raw(Box::new(HFClientSync::new()?));
        Ok("")
    })
}

#[unsafe(no_mangle)]
extern "C" fn wl_hub_free(_client: Box<HFClientSync>) {}

#[unsafe(no_mangle)]
extern "C" fn wl_hub_download(
    client: &HFClientSync,
    model: Bytes,
    revision: Bytes,
    file: Bytes,
    progress: Progress,
    http_status: &mut i32,
    out: Output,
) -> bool {
    let reporter = Arc::new(Reporter(Mutex::new(Some(progress))));
    let succeeded = guard(out, || {
        let (owner, name) = hf_hub::split_id(model.text()?);
        let result = client
            .model(owner, name)
            .download_file()
            .filename(file.text()?)
            .revision(revision.text()?)
            .progress(reporter.clone())
            .send();
        *http_status = match result {
            Err(HFError::AuthRequired { .. }) => 401,
            Err(HFError::Forbidden { .. }) => 403,
            Err(HFError::EntryNotFound { .. }) => 404,
            _ => 0,
        };
        Ok(result?.into_os_string().into_encoded_bytes())
    });
    if let Ok(mut progress) = reporter.0.lock() {
        *progress = None;
    }
    succeeded
}
