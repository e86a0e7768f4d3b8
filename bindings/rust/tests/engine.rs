//! WARPLOOM_TEST_MODEL names a folder with a small config.json and SmolLM2's tokenizer.

use std::collections::HashMap;
use std::pin::Pin;
use std::sync::{Arc, LazyLock, Mutex, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use futures_core::Stream;
use warploom::{Dtype, Memory, Tensor, Unfinished, Update, Weights};
use warploom::{Engine, ErrorKind, Event, Finish, Format, Masker, Options, Request};

const PATIENCE: Duration = Duration::from_secs(60);
static ENGINE: LazyLock<Engine> = LazyLock::new(open);

fn open() -> Engine {
    open_with(Options::default())
}

fn open_with(mut options: Options) -> Engine {
    options.device = Some("cpu".into());
    options.threads = Some(1);
    options.kv_cache_tokens = Some(16384);
    options.random_weights = true;
    Engine::open(
        std::env::var("WARPLOOM_TEST_MODEL").expect("WARPLOOM_TEST_MODEL"),
        &options,
    )
    .unwrap()
}

fn greedy(mut request: Request, max_tokens: u32) -> Request {
    request.max_tokens = Some(max_tokens);
    request.temperature = Some(0.0);
    request.ignore_eos = true;
    request
}

fn whole(mut request: Request) -> warploom::Result<Event> {
    request.single_event = true;
    ENGINE.generate(&request)?.wait(PATIENCE).unwrap()
}

/// A long request that makes no token until the sender is dropped. The receiver gets a message for
/// each token, and is disconnected when the masker has been dropped.
fn gated() -> (Request, mpsc::Sender<()>, mpsc::Receiver<()>) {
    let (gate, opened) = mpsc::channel();
    let (count, counted) = mpsc::channel();
    let opened = Mutex::new(opened);
    let mut request = greedy(Request::tokens([1, 2, 3]), 8000);
    request.mask = Some(Masker::new(move |_, _| {
        opened.lock().unwrap().recv().ok();
        count.send(()).ok();
    }));
    (request, gate, counted)
}

struct Wakes(mpsc::Sender<()>);

impl Wake for Wakes {
    fn wake(self: Arc<Self>) {
        self.0.send(()).ok();
    }
}

#[test]
fn options_reach_the_engine() {
    let mut options = Options::default();
    options.quantization = Some("int8".into());
    options.kv_cache_dtype = Some("fp8".into());
    options.data_parallel_size = Some(2);
    options.speculate = Some("ngram".into());
    options.num_speculative_tokens = Some(2); // Which would be refused alone.
    let info = open_with(options).info().unwrap();
    assert!(info.device.starts_with("2 ranks"));
    assert_eq!(info.quantization, "int8");
    assert_eq!(info.kv_cache_dtype, "float8_e4m3fn");
    assert_eq!(ENGINE.info().unwrap().quantization, "none");
}

#[test]
fn it_sleeps_and_takes_new_weights() {
    let mut options = Options::default();
    options.enable_sleep_mode = true;
    let engine = open_with(options);
    let mut request = greedy(Request::tokens([1, 2, 3]), 4);
    request.single_event = true;

    engine.sleep(1, Memory::All, Unfinished::Finish).unwrap();
    engine.wake(Memory::Weights).unwrap();
    assert!(engine.is_sleeping().unwrap());
    let refusal = engine.generate(&request).err().unwrap();
    assert_eq!(refusal.kind, ErrorKind::Unavailable);

    let update = |bytes| {
        let norm = Tensor {
            name: "model.norm.weight",
            dtype: Dtype::BFloat16,
            shape: &[64],
            bytes,
        };
        engine.update_weights(Weights::Tensors(&[norm]), &Update::default())
    };
    assert_eq!(
        update(&[0; 64]).unwrap_err().kind,
        ErrorKind::InvalidArgument
    );
    update(&[0; 128]).unwrap();
    engine.wake(Memory::All).unwrap();
    let reply = engine
        .generate(&request)
        .unwrap()
        .wait(PATIENCE)
        .unwrap()
        .unwrap();
    assert_eq!(reply.tokens, [0; 4]); // All logits tie.
    assert_eq!(reply.weight_version, "1");
}

#[test]
fn text_messages_and_tokens_are_the_same_prompt() {
    let content = "a \"b\" \\ \n\0 é 🙂";
    let chat = whole(greedy(Request::messages(&[("user", content)]), 4)).unwrap();
    let text = ENGINE.detokenize(&chat.prompt_tokens, true).unwrap();
    assert!(text.contains(content), "{text:?}");
    assert_eq!(ENGINE.tokenize(&text, false).unwrap(), chat.prompt_tokens);
    assert_eq!(chat.tokens.len(), 4);
    for request in [Request::text(text), Request::tokens(chat.prompt_tokens)] {
        assert_eq!(whole(greedy(request, 4)).unwrap().tokens, chat.tokens);
    }
}

#[test]
fn pull_gets_the_submitted_requests_of_all_threads_and_no_others() {
    let engine = &open();
    let request = |token| greedy(Request::tokens([token, 7]), 5);
    let reply = engine.generate(&request(1)).unwrap();
    let ids = thread::scope(|scope| {
        let threads = [1, 2, 3].map(|token| scope.spawn(move || engine.submit(&request(token))));
        threads.map(|thread| thread.join().unwrap().unwrap())
    });
    let mut tokens = HashMap::<_, Vec<u32>>::new();
    let mut finished = 0;
    while finished < ids.len() {
        let event = engine.pull(PATIENCE).unwrap().unwrap();
        finished += usize::from(event.finish.is_some());
        tokens
            .entry(event.request_id)
            .or_default()
            .extend(event.tokens);
    }
    for (token, id) in (1..).zip(ids) {
        assert_eq!(tokens[&id], whole(request(token)).unwrap().tokens);
    }
    assert_eq!(
        reply
            .blocking()
            .flat_map(|event| event.unwrap().tokens)
            .collect::<Vec<_>>(),
        tokens[&ids[0]]
    );
    assert_eq!(engine.pull(Duration::ZERO), Ok(None));

    // Events arrive in order, so the submitted request's is ready before the longer reply ends.
    engine.submit(&greedy(request(1), 1)).unwrap();
    engine
        .generate(&request(1))
        .unwrap()
        .blocking()
        .for_each(drop);
    assert_eq!(engine.ready_count(), 1);
    let stats = engine.stats().unwrap();
    assert_eq!(stats.prompt_tokens, 12);
    assert_eq!(
        stats.total_pages * stats.page_tokens,
        engine.info().unwrap().kv_cache_tokens
    );
}

#[test]
fn cancel_and_shutdown_give_one_final_event_each() {
    let engine = open();
    let request = greedy(Request::tokens([1]), 8000);
    let (first, second) = (
        engine.submit(&request).unwrap(),
        engine.submit(&request).unwrap(),
    );
    let mut finals = std::iter::from_fn(|| engine.pull(PATIENCE).ok().flatten())
        .filter_map(|event| Some((event.request_id, event.finish?)));
    engine.cancel(first);
    assert_eq!(finals.next(), Some((first, Finish::Cancelled)));
    engine.cancel(first);
    engine.shutdown();
    assert_eq!(finals.collect::<Vec<_>>(), [(second, Finish::Cancelled)]);
    assert_eq!(
        engine.pull(Duration::MAX).unwrap_err().kind,
        ErrorKind::ShutDown
    );
    assert_eq!(
        engine.submit(&request).unwrap_err().kind,
        ErrorKind::ShutDown
    );
}

#[test]
fn a_stream_is_woken_only_by_an_event_and_keeps_its_engine() {
    let (request, gate, _) = gated();
    let mut reply = open().generate(&greedy(request, 3)).unwrap();
    let (sender, wakes) = mpsc::channel();
    let waker = Waker::from(Arc::new(Wakes(sender)));
    let mut poll = || Pin::new(&mut reply).poll_next(&mut Context::from_waker(&waker));
    assert!(poll().is_pending());
    assert!(wakes.recv_timeout(Duration::from_millis(50)).is_err());
    drop(gate);
    wakes.recv_timeout(PATIENCE).unwrap();
    let mut tokens = 0;
    loop {
        match poll() {
            Poll::Pending => {
                assert_ne!(tokens, 0, "woken without an event");
                wakes.recv_timeout(PATIENCE).unwrap();
            }
            Poll::Ready(Some(event)) => tokens += event.unwrap().tokens.len(),
            Poll::Ready(None) => break,
        }
    }
    assert_eq!(tokens, 3);
}

#[test]
fn dropping_a_stream_cancels_it_and_frees_its_masker() {
    let engine = open();
    let (request, gate, counted) = gated();
    drop(engine.generate(&request).unwrap());
    drop((request, gate));
    assert!(counted.iter().count() < 10);
    assert_eq!(engine.ready_count(), 0);
}

#[test]
fn a_masker_may_hold_the_last_clone_of_its_engine() {
    let engine = open();
    let (sender, dropped) = mpsc::channel::<()>();
    let held = (engine.clone(), sender);
    let mut request = greedy(Request::tokens([1]), 20);
    request.mask = Some(Masker::new(move |_, _| _ = std::hint::black_box(&held)));
    engine.submit(&request).unwrap();
    drop((engine, request));
    assert_eq!(
        dropped.recv_timeout(PATIENCE),
        Err(mpsc::RecvTimeoutError::Disconnected)
    );
}

#[test]
fn a_mask_chooses_the_tokens_and_its_panic_fails_only_its_request() {
    let mut request = greedy(Request::tokens([1]), 3);
    request.mask = Some(Masker::new(|_, _| panic!("expected")));
    assert!(whole(request.clone()).is_err());
    request.mask = Some(Masker::new(|generated, mask| {
        mask.forbid_all();
        mask.set(generated.last().unwrap_or(&100) + 33, true);
    }));
    assert_eq!(whole(request).unwrap().tokens, [133, 166, 199]);
}

#[test]
fn logprobs_cover_the_reply_and_the_prompt() {
    let mut request = greedy(Request::tokens([5, 6, 7]), 2);
    request.logprobs = Some(3);
    request.prompt_logprobs = true;
    let event = whole(request).unwrap();
    assert_eq!(
        event
            .prompt_scores
            .iter()
            .map(|score| score.token)
            .collect::<Vec<_>>(),
        [6, 7]
    );
    assert_eq!(event.scores.len(), 2);
    for (score, token) in event.scores.iter().zip(event.tokens) {
        assert_eq!(
            (score.rank, score.top.len(), score.top[0]),
            (1, 3, (token, score.logprob))
        );
    }
}

#[test]
fn formats_stops_and_deadlines_reach_the_engine() {
    let mut request = greedy(Request::text("x"), 20);
    request.format = Format::Regex("one two three".into());
    request.stop_strings = vec![" two".into()];
    let event = whole(request).unwrap();
    assert_eq!(
        (event.text.as_str(), event.stop_string.as_deref()),
        ("one", Some(" two"))
    );

    let mut request = greedy(Request::text("x"), 8000);
    request.deadline = Some(Duration::ZERO);
    assert_eq!(whole(request).unwrap().finish, Some(Finish::Deadline));
}

#[test]
fn bad_input_is_an_error_that_names_the_cause() {
    let mut nul = Request::text("x");
    nul.stop_strings = vec!["\0".into()];
    assert_eq!(whole(nul).unwrap_err().field, "stop_strings");
    assert_eq!(
        whole(greedy(Request::text("x"), u32::MAX))
            .unwrap_err()
            .field,
        "max_tokens"
    );
    for request in [
        Request::tokens([u32::MAX]),
        Request::tokens([]),
        Request::chat_json("{"),
    ] {
        assert_eq!(whole(request).unwrap_err().kind, ErrorKind::InvalidArgument);
    }
    let error = Engine::open("/no/such/model", &Options::default()).unwrap_err();
    assert!(error.message.contains("/no/such/model"), "{error}");
}
