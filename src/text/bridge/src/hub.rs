use crate::{Bytes, Output, Result, guard};
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClientSync, HFError};
use std::ffi::c_void;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{fs, thread};

#[repr(C)]
struct Progress {
    context: *mut c_void,
    report: extern "C" fn(*mut c_void, done_bytes: u64, total_bytes: u64),
}

/// From a download's thread to the caller's.
enum News {
    Progress { done_bytes: u64, total_bytes: u64 },
    End(Result<PathBuf>),
}

struct Reporter {
    news: Sender<News>,
    announced_bytes: OnceLock<u64>,
}

impl ProgressHandler for Reporter {
    fn on_progress(&self, event: &ProgressEvent) {
        match event {
            ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }) => {
                let _ = self.announced_bytes.set(*total_bytes);
            }
            ProgressEvent::Download(DownloadEvent::Progress { files }) => {
                for file in files {
                    let _ = self.news.send(News::Progress {
                        done_bytes: file.bytes_completed,
                        total_bytes: file.total_bytes,
                    });
                }
            }
            _ => {}
        }
    }
}

impl Reporter {
    /// hf-hub checks the status of the HEAD alone, and caches whatever body the GET returns. It
    /// announces 0 bytes where the HEAD gave no size.
    fn check_size(&self, link: PathBuf) -> Result<PathBuf> {
        let announced = self.announced_bytes.get().copied().unwrap_or(0);
        let stored = fs::metadata(&link)?.len();
        if announced == 0 || stored == announced {
            return Ok(link);
        }
        fs::remove_file(fs::canonicalize(&link)?)?;
        fs::remove_file(&link)?;
        Err(format!("got {stored} bytes instead of {announced}, perhaps an error page").into())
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

/// hf-hub's HEAD requests take no time limit, so the download runs on a thread that can be left
/// behind. A Xet transfer reports progress on a timer, and is ended by its own limits.
#[unsafe(no_mangle)]
extern "C" fn wl_hub_download(
    client: &HFClientSync,
    model: Bytes,
    revision: Bytes,
    file: Bytes,
    silence_seconds: u32,
    progress: Progress,
    http_status: &mut i32,
    out: Output,
) -> bool {
    guard(out, || {
        let (client, model) = (client.clone(), model.text()?.to_owned());
        let (file, revision) = (file.text()?.to_owned(), revision.text()?.to_owned());
        let (sender, news) = mpsc::channel();
        let reporter = Arc::new(Reporter {
            news: sender,
            announced_bytes: OnceLock::new(),
        });
        thread::Builder::new().spawn(move || {
            let handler = reporter.clone().into();
            let result = warploom_download::download(&client, &model, revision, file, handler)
                .map_err(Into::into)
                .and_then(|link| reporter.check_size(link));
            let _ = reporter.news.send(News::End(result));
        })?;

        let result = loop {
            match news.recv_timeout(Duration::from_secs(silence_seconds.into())) {
                Ok(News::Progress {
                    done_bytes,
                    total_bytes,
                }) => {
                    (progress.report)(progress.context, done_bytes, total_bytes);
                }
                Ok(News::End(result)) => break result,
                Err(RecvTimeoutError::Timeout) => {
                    break Err(format!("the Hub sent nothing for {silence_seconds} s").into());
                }
                Err(RecvTimeoutError::Disconnected) => break Err("hf-hub panicked".into()),
            }
        };
        *http_status = match result.as_ref().map_err(|error| error.downcast_ref()) {
            Err(Some(HFError::AuthRequired { .. })) => 401,
            Err(Some(HFError::Forbidden { .. })) => 403,
            Err(Some(HFError::EntryNotFound { .. })) => 404,
            _ => 0,
        };
        Ok(result?.into_os_string().into_encoded_bytes())
    })
}
