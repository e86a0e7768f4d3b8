use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::{fmt, slice};

use crate::ffi;

/// The tokens that may come next. All are allowed at first. Ids past the vocabulary are ignored.
#[derive(Debug)]
pub struct Mask<'a>(&'a mut [u32]);

impl Mask<'_> {
    pub fn set(&mut self, token: u32, allowed: bool) {
        if let Some(word) = self.0.get_mut(token as usize / 32) {
            *word = (*word & !(1 << (token % 32))) | (u32::from(allowed) << (token % 32));
        }
    }

    pub fn forbid_all(&mut self) {
        self.0.fill(0);
    }

    /// Token t is bit t % 32 of word t / 32.
    pub fn words(&mut self) -> &mut [u32] {
        self.0
    }
}

type Choose = dyn Fn(&[u32], &mut Mask) + Send + Sync;

/// Chooses each next token's [`Mask`] from the tokens generated so far.
#[derive(Clone)]
pub struct Masker(Arc<Choose>);

impl Masker {
    /// `choose` runs on the engine's threads, so it must not wait for events, or shut down or drop
    /// the engine. A panic fails its request alone. The reply may end while an end token is allowed.
    pub fn new(choose: impl Fn(&[u32], &mut Mask) + Send + Sync + 'static) -> Self {
        Self(Arc::new(choose))
    }

    /// # Safety
    /// `masker` is a live `Masker`; the rest is as `warploom_mask_fn` promises.
    pub(crate) unsafe extern "C" fn call(
        masker: *mut c_void,
        generated: *const u32,
        count: usize,
        mask: *mut u32,
        words: usize,
    ) -> bool {
        let masker = unsafe { &*masker.cast::<Self>() };
        let generated = unsafe { ffi::slice(generated, count) };
        let mut mask = Mask(unsafe { slice::from_raw_parts_mut(mask, words) });
        catch_unwind(AssertUnwindSafe(|| masker.0(generated, &mut mask))).is_ok()
    }
}

impl fmt::Debug for Masker {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("Masker")
    }
}
