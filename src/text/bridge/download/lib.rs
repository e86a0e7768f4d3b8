//! hf-hub's download is generic, so it compiles in the crate that calls it. This crate is not
//! optimized, while the bridge, which holds the tokenizer's generic code, must be.

use hf_hub::progress::Progress;
use hf_hub::{HFClientSync, HFResult};
use std::path::PathBuf;

#[inline(never)]
pub fn download(
    client: &HFClientSync,
    model: &str,
    revision: String,
    file: String,
    progress: Progress,
) -> HFResult<PathBuf> {
    let (owner, name) = hf_hub::split_id(model);
    client
        .model(owner, name)
        .download_file()
        .filename(file)
        .revision(revision)
        .progress(progress)
        .send()
}
