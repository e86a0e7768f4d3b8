use std::collections::VecDeque;
use std::sync::{Condvar, Mutex};
use std::task::{Poll, Waker};
use std::time::Duration;

use crate::{Error, Event, Result};

/// Events on their way to threads that block, or to one task.
#[derive(Default)]
pub(crate) struct Inbox {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    events: VecDeque<Event>,
    closed: Option<Error>,
    waker: Option<Waker>,
}

impl State {
    fn take(&mut self) -> Option<Result<Event>> {
        self.events
            .pop_front()
            .map(Ok)
            .or_else(|| self.closed.clone().map(Err))
    }
}

impl Inbox {
    pub fn push(&self, event: Event) {
        self.change(|state| state.events.push_back(event));
    }

    /// Readers get `reason` after the events that remain.
    pub fn close(&self, reason: &Error) {
        self.change(|state| state.closed = Some(reason.clone()));
    }

    pub fn len(&self) -> usize {
        self.state.lock().unwrap().events.len()
    }

    pub fn wait(&self, timeout: Duration) -> Option<Result<Event>> {
        let idle = |state: &mut State| state.events.is_empty() && state.closed.is_none();
        self.changed
            .wait_timeout_while(self.state.lock().unwrap(), timeout, idle)
            .unwrap()
            .0
            .take()
    }

    pub fn poll(&self, waker: &Waker) -> Poll<Result<Event>> {
        // A waker runs foreign code, so it is cloned, woken and dropped outside the lock.
        let mut waker = Some(waker.clone());
        let mut state = self.state.lock().unwrap();
        let taken = state.take();
        if taken.is_none() {
            std::mem::swap(&mut state.waker, &mut waker);
        }
        taken.map_or(Poll::Pending, Poll::Ready)
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock().unwrap();
        change(&mut state);
        let waker = state.waker.take();
        drop(state);
        self.changed.notify_all();
        if let Some(waker) = waker {
            waker.wake();
        }
    }
}
