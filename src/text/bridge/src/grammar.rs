use crate::{Bytes, Output, Result, Slice, guard};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::thread;

#[unsafe(no_mangle)]
extern "C" fn wl_json_merge(json: Bytes, overlay: Bytes, out: Output) -> bool {
    guard(out, || {
        let mut value: Value = serde_json::from_slice(json.get())?;
        if value.is_object() {
            llguidance::json_merge(&mut value, &serde_json::from_slice(overlay.get())?);
        }
        Ok(value.to_string())
    })
}

#[unsafe(no_mangle)]
extern "C" fn wl_vocabulary_new(
    tokens: Slice<Bytes>,
    end_token: u32,
    handle: &mut *mut ParserFactory,
    out: Output,
) -> bool {
    guard(out, || {
        let words: Vec<Vec<u8>> = tokens.get().iter().map(|t| t.get().to_vec()).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len().try_into()?, end_token), &words);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment)?;
        factory.quiet().limits_mut().verbose_errors = false;
        *handle = Box::into_raw(Box::new(factory));
        Ok("")
    })
}

#[unsafe(no_mangle)]
extern "C" fn wl_vocabulary_free(_factory: Box<ParserFactory>) {}

#[unsafe(no_mangle)]
extern "C" fn wl_matcher_new(
    factory: &ParserFactory,
    kind: Bytes,
    grammar: Bytes,
    stack_bytes: usize,
    handle: &mut *mut Matcher,
    out: Output,
) -> bool {
    guard(out, || {
        let (kind, grammar) = (kind.text()?, grammar.text()?);
        let compile = || -> Result<Matcher> {
            let parser = factory.create_parser(TopLevelGrammar::from_tagged_str(kind, grammar)?)?;
            Ok(Matcher::new(Ok(parser)))
        };
        let matcher = thread::scope(|scope| {
            let builder = thread::Builder::new().stack_size(stack_bytes);
            let compiled = builder.spawn_scoped(scope, compile)?.join();
            compiled.unwrap_or_else(|panic| resume_unwind(panic))
        })?;
        *handle = Box::into_raw(Box::new(matcher));
        Ok("")
    })
}

#[unsafe(no_mangle)]
extern "C" fn wl_matcher_clone(matcher: &Matcher, handle: &mut *mut Matcher, out: Output) -> bool {
    guard(out, || {
        *handle = Box::into_raw(Box::new(matcher.deep_clone()));
        Ok("")
    })
}

#[unsafe(no_mangle)]
extern "C" fn wl_matcher_free(_matcher: Box<Matcher>) {}

#[unsafe(no_mangle)]
extern "C" fn wl_matcher_mask(matcher: &mut Matcher, out: Output) -> bool {
    guard(out, || {
        let mask = matcher.compute_mask_or_eos()?;
        let words: Vec<_> = mask.as_slice().iter().map(|w| w.to_ne_bytes()).collect();
        Ok(words.into_flattened())
    })
}

#[unsafe(no_mangle)]
extern "C" fn wl_matcher_accept(matcher: &mut Matcher, token: u32, out: Output) -> bool {
    guard(out, || {
        matcher.consume_token(token)?;
        Ok("")
    })
}
