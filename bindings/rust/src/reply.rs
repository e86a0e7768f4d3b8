use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;
use std::{fmt, future};

use futures_core::{FusedStream, Stream};

use crate::inbox::Inbox;
use crate::{Engine, Event, Finish, RequestId, Result};

/// One request's events, as a [`Stream`] for any runtime. It ends after the final event, or after
/// an error in that event's place. Dropping it cancels the request.
#[must_use = "dropping a reply cancels its request"]
pub struct Reply {
    engine: Engine,
    id: RequestId,
    inbox: Arc<Inbox>,
    ended: bool,
}

impl Reply {
    pub(crate) fn new(engine: Engine, id: RequestId, inbox: Arc<Inbox>) -> Self {
        Self {
            engine,
            id,
            inbox,
            ended: false,
        }
    }

    pub fn id(&self) -> RequestId {
        self.id
    }

    /// No event is lost if the future is dropped.
    pub async fn recv(&mut self) -> Option<Result<Event>> {
        future::poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// Blocks for the next event. `None` means the timeout, or the end if [`Self::has_ended`].
    pub fn wait(&mut self, timeout: Duration) -> Option<Result<Event>> {
        if self.ended {
            return None;
        }
        self.inbox.wait(timeout).map(|taken| self.deliver(taken))
    }

    /// An iterator that blocks for each event.
    pub fn blocking(mut self) -> impl Iterator<Item = Result<Event>> {
        std::iter::from_fn(move || self.wait(Duration::MAX))
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    fn deliver(&mut self, taken: Result<Event>) -> Result<Event> {
        self.ended = !matches!(taken, Ok(Event { finish: None, .. }));
        match taken {
            Ok(Event {
                finish: Some(Finish::Failed(error)),
                ..
            }) => Err(error),
            other => other,
        }
    }
}

impl Stream for Reply {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<Self::Item>> {
        if self.ended {
            return Poll::Ready(None);
        }
        self.inbox
            .poll(context.waker())
            .map(|taken| Some(self.deliver(taken)))
    }
}

impl FusedStream for Reply {
    fn is_terminated(&self) -> bool {
        self.ended
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        if !self.ended {
            self.engine.cancel(self.id);
        }
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("Reply").field(&self.id).finish()
    }
}
