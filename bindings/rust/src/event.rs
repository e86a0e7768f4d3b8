use crate::{Error, ffi};

/// An engine's ids count up from 1.
pub type RequestId = u64;

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Finish {
    /// An end token, a stop token or a stop string.
    Stop,
    Length,
    ToolCalls,
    Cancelled,
    Deadline,
    Failed(Error),
    /// A reason that a later library has added, by its number in `warploom.h`.
    Other(i32),
}

/// Of the model's own distribution, before penalties, masks and temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TokenScore {
    pub token: u32,
    pub logprob: f32,
    /// 1 for the likeliest.
    pub rank: u32,
    /// Tokens and their logprobs, the likeliest first.
    pub top: Vec<(u32, f32)>,
}

/// A part of a call. The first has its `id` and `name`; all add to its JSON `arguments`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    pub index: u32,
    pub id: String,
    pub name: String,
    pub arguments: String,
}

/// What a reply has grown by.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Event {
    pub request_id: RequestId,
    /// Set in the request's final event, and in no other.
    pub finish: Option<Finish>,
    pub stop_token: Option<u32>,
    pub stop_string: Option<String>,
    pub tokens: Vec<u32>,
    /// With `logprobs`, one for each token.
    pub scores: Vec<TokenScore>,
    pub text: String,
    pub reasoning: String,
    pub tool_calls: Vec<ToolCall>,
    /// In the first event only.
    pub prompt_tokens: Vec<u32>,
    /// In the first event, with `prompt_logprobs`. They start at the second token.
    pub prompt_scores: Vec<TokenScore>,
    pub total_prompt_tokens: u64,
    pub total_cached_tokens: u64,
    pub total_generated_tokens: u64,
    pub total_reasoning_tokens: u64,
    pub weight_version: String,
}

impl Event {
    /// # Safety
    /// The library made `raw`.
    pub(crate) unsafe fn copy(raw: &ffi::warploom_event) -> Self {
        unsafe {
            let text = |bytes, size| String::from_utf8_lossy(ffi::slice(bytes, size)).into_owned();
            let score = |score: &ffi::warploom_token_score| TokenScore {
                token: score.token,
                logprob: score.logprob,
                rank: score.rank,
                top: ffi::slice(score.top, score.top_count)
                    .iter()
                    .map(|top| (top.token, top.logprob))
                    .collect(),
            };
            let scores = |items, count| ffi::slice(items, count).iter().map(score).collect();
            let call = |call: &ffi::warploom_tool_call| ToolCall {
                index: call.index,
                id: ffi::string(call.id),
                name: ffi::string(call.name),
                arguments: ffi::string(call.arguments),
            };
            Self {
                request_id: raw.request_id,
                finish: match raw.finish_reason {
                    ffi::WARPLOOM_FINISH_NONE => None,
                    ffi::WARPLOOM_FINISH_STOP => Some(Finish::Stop),
                    ffi::WARPLOOM_FINISH_LENGTH => Some(Finish::Length),
                    ffi::WARPLOOM_FINISH_TOOL_CALLS => Some(Finish::ToolCalls),
                    ffi::WARPLOOM_FINISH_CANCELLED => Some(Finish::Cancelled),
                    ffi::WARPLOOM_FINISH_DEADLINE => Some(Finish::Deadline),
                    ffi::WARPLOOM_FINISH_ERROR => Some(Finish::Failed(Error::copy(raw.error))),
                    other => Some(Finish::Other(other)),
                },
                stop_token: raw.stop_token.try_into().ok(),
                stop_string: Some(ffi::string(raw.stop_string)).filter(|stop| !stop.is_empty()),
                tokens: ffi::slice(raw.tokens, raw.token_count).to_vec(),
                scores: scores(raw.scores, raw.token_count),
                text: text(raw.text, raw.text_size),
                reasoning: text(raw.reasoning, raw.reasoning_size),
                tool_calls: ffi::slice(raw.tool_calls, raw.tool_call_count)
                    .iter()
                    .map(call)
                    .collect(),
                prompt_tokens: ffi::slice(raw.prompt_tokens, raw.prompt_token_count).to_vec(),
                prompt_scores: scores(raw.prompt_scores, raw.prompt_score_count),
                total_prompt_tokens: raw.total_prompt_tokens,
                total_cached_tokens: raw.total_cached_tokens,
                total_generated_tokens: raw.total_generated_tokens,
                total_reasoning_tokens: raw.total_reasoning_tokens,
                weight_version: ffi::string(raw.weight_version),
            }
        }
    }
}
