//! Owns the C engine, and sends each of its events to the inbox that its request named.

use std::collections::HashMap;
use std::ptr;
use std::sync::{Arc, Mutex};

use crate::error::check;
use crate::inbox::Inbox;
use crate::{Event, Masker, Request, RequestId, Result, ffi};

struct Route {
    inbox: Arc<Inbox>,
    masker: Option<Masker>,
}

pub(crate) struct Handle {
    pub raw: *mut ffi::warploom_engine,
    /// For [`crate::Engine::pull`].
    pub pulled: Arc<Inbox>,
    /// Of unfinished requests, by their address, which is the request's `user_data`. Its id would
    /// not do, since an event can come before the id is known.
    routes: Mutex<HashMap<usize, Arc<Route>>>,
}

// SAFETY: any thread may call the engine at any time, except to close it, which only `drop` does.
unsafe impl Send for Handle {}
unsafe impl Sync for Handle {}

impl Handle {
    /// # Safety
    /// `raw` is an open engine, which this takes over.
    pub unsafe fn new(raw: *mut ffi::warploom_engine) -> Self {
        Self {
            raw,
            pulled: Arc::default(),
            routes: Mutex::default(),
        }
    }

    pub fn submit(&self, request: &Request, inbox: &Arc<Inbox>) -> Result<RequestId> {
        let mut raw = ffi::warploom_request::default();
        let size = size_of_val(&raw);
        // SAFETY: `raw` has that size.
        unsafe { check(ffi::warploom_request_init(self.raw, &mut raw, size))? };

        let route = Arc::new(Route {
            inbox: inbox.clone(),
            masker: request.mask.clone(),
        });
        let key = Arc::as_ptr(&route).addr();
        raw.user_data = ptr::without_provenance_mut(key);
        if let Some(masker) = &route.masker {
            raw.mask = Some(Masker::call);
            raw.mask_user_data = ptr::from_ref(masker).cast_mut().cast();
        }
        self.routes.lock().unwrap().insert(key, route.clone());
        let submitted = request.with_raw(raw, |raw| {
            let mut id = 0;
            // SAFETY: the call copies all but the masker, whose route stays until the final event.
            unsafe { check(ffi::warploom_submit(self.raw, raw, &mut id)).map(|()| id) }
        });
        if submitted.is_err() {
            self.routes.lock().unwrap().remove(&key);
        }
        submitted
    }

    pub fn shutdown(&self) {
        // SAFETY: the engine is open.
        unsafe { ffi::warploom_engine_shutdown(self.raw) }
    }

    /// Returns after a shutdown, and sleeps while nothing happens. Wakers and the destructors of
    /// maskers run on this thread, where they cannot hold up the engine.
    pub fn dispatch(&self) {
        let reason = loop {
            if let Err(error) = self.dispatch_one() {
                break error;
            }
        };
        self.shutdown();
        let routes = std::mem::take(&mut *self.routes.lock().unwrap());
        for route in routes
            .values()
            .filter(|route| !Arc::ptr_eq(&route.inbox, &self.pulled))
        {
            route.inbox.close(&reason);
        }
        self.pulled.close(&reason);
    }

    fn dispatch_one(&self) -> Result<()> {
        let mut raw = ptr::null_mut();
        // SAFETY: without a timeout, success gives an event, which is copied before it is freed.
        let (key, event) = unsafe {
            check(ffi::warploom_wait(
                self.raw,
                ffi::ANY_REQUEST,
                ffi::FOREVER,
                &mut raw,
            ))?;
            let copy = ((*raw).user_data.addr(), Event::copy(&*raw));
            ffi::warploom_event_free(raw);
            copy
        };
        let route = match event.finish {
            Some(_) => self.routes.lock().unwrap().remove(&key),
            None => self.routes.lock().unwrap().get(&key).cloned(),
        };
        if let Some(route) = route {
            route.inbox.push(event);
        }
        Ok(())
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: no call is running, as each borrows the handle.
        unsafe { ffi::warploom_engine_close(self.raw) }
    }
}
