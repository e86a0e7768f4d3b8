use std::ptr;
use std::time::Duration;

use crate::error::{c_string, signed};
use crate::{Masker, Result, ffi};

#[derive(Clone, Debug)]
enum Prompt {
    Text(String),
    Chat(String),
    Tokens(Vec<u32>),
}

impl Default for Prompt {
    fn default() -> Self {
        Self::Text(String::new())
    }
}

/// What the reply must match.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub enum Format {
    #[default]
    Text,
    JsonObject,
    JsonSchema(String),
    Regex(String),
    /// GBNF or Lark.
    Grammar(String),
}

/// A prompt, and how to continue it. Sampling settings that are `None` are the model's.
#[derive(Clone, Debug, Default)]
pub struct Request {
    prompt: Prompt,
    /// `None`: until the context is full. 0 only scores the prompt.
    pub max_tokens: Option<u32>,
    pub min_tokens: Option<u32>,
    /// 0 is greedy.
    pub temperature: Option<f32>,
    /// 0 keeps all.
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    /// `None`: every submission draws its own.
    pub seed: Option<u64>,
    /// 0: each token's own. Up to 20: also so many of the likeliest.
    pub logprobs: Option<u32>,
    pub prompt_logprobs: bool,
    /// Of the model's end tokens; `stop_tokens` still stop.
    pub ignore_eos: bool,
    /// The text includes the stop string or token.
    pub keep_stop: bool,
    pub keep_special_tokens: bool,
    /// The final event is the only one, and has the whole reply.
    pub single_event: bool,
    pub stop_strings: Vec<String>,
    pub stop_tokens: Vec<u32>,
    /// Empty allows all.
    pub allowed_tokens: Vec<u32>,
    pub logit_bias: Vec<(u32, f32)>,
    pub format: Format,
    /// Not together with a `format`, or with tools that need a grammar.
    pub mask: Option<Masker>,
    /// Requests share cached prefixes only if theirs are equal.
    pub cache_salt: String,
    /// The name of a loaded LoRA adapter, or empty.
    pub adapter: String,
    /// Lower starts first.
    pub priority: i64,
    /// From submission, time in the queue included.
    pub deadline: Option<Duration>,
}

impl Request {
    /// The tokenizer adds its special tokens.
    pub fn text(text: impl Into<String>) -> Self {
        Self {
            prompt: Prompt::Text(text.into()),
            ..Self::default()
        }
    }

    pub fn tokens(tokens: impl Into<Vec<u32>>) -> Self {
        Self {
            prompt: Prompt::Tokens(tokens.into()),
            ..Self::default()
        }
    }

    /// A chat of roles and their texts, such as `[("user", "Hello")]`.
    pub fn messages(messages: &[(impl AsRef<str>, impl AsRef<str>)]) -> Self {
        let objects = messages.iter().map(|(role, content)| {
            let (role, content) = (escape(role.as_ref()), escape(content.as_ref()));
            format!(r#"{{"role":"{role}","content":"{content}"}}"#)
        });
        Self::chat_json(format!(
            r#"{{"messages":[{}]}}"#,
            objects.collect::<Vec<_>>().join(",")
        ))
    }

    /// An object with `messages`, and perhaps `tools` and the like, as in OpenAI's chat completions.
    pub fn chat_json(json: impl Into<String>) -> Self {
        Self {
            prompt: Prompt::Chat(json.into()),
            ..Self::default()
        }
    }

    /// Lays this request, but for its mask, over `raw`. The pointers live only during `submit`.
    pub(crate) fn with_raw<T>(
        &self,
        raw: ffi::warploom_request,
        submit: impl FnOnce(&ffi::warploom_request) -> Result<T>,
    ) -> Result<T> {
        let stops = self
            .stop_strings
            .iter()
            .map(|stop| c_string("stop_strings", stop));
        let stops = stops.collect::<Result<Vec<_>>>()?;
        let stop_pointers: Vec<_> = stops.iter().map(|stop| stop.as_ptr()).collect();
        let biases: Vec<_> = self
            .logit_bias
            .iter()
            .map(|&(token, bias)| ffi::warploom_logit_bias { token, bias })
            .collect();
        let (format, format_text) = match &self.format {
            Format::Text => (ffi::WARPLOOM_FORMAT_TEXT, None),
            Format::JsonObject => (ffi::WARPLOOM_FORMAT_JSON_OBJECT, None),
            Format::JsonSchema(text) => (ffi::WARPLOOM_FORMAT_JSON_SCHEMA, Some(text)),
            Format::Regex(text) => (ffi::WARPLOOM_FORMAT_REGEX, Some(text)),
            Format::Grammar(text) => (ffi::WARPLOOM_FORMAT_GRAMMAR, Some(text)),
        };
        let format_text = format_text
            .map(|text| c_string("format", text))
            .transpose()?;
        let salt = c_string("cache_salt", &self.cache_salt)?;
        let adapter = c_string("adapter", &self.adapter)?;
        // To the C API, 0 means no deadline.
        let deadline_ms = self.deadline.map(|deadline| deadline.as_millis().max(1));

        let mut raw = ffi::warploom_request {
            max_tokens: signed("max_tokens", self.max_tokens, raw.max_tokens)?,
            min_tokens: signed("min_tokens", self.min_tokens, raw.min_tokens)?,
            temperature: self.temperature.unwrap_or(raw.temperature),
            top_k: signed("top_k", self.top_k, raw.top_k)?,
            top_p: self.top_p.unwrap_or(raw.top_p),
            min_p: self.min_p.unwrap_or(raw.min_p),
            repetition_penalty: self.repetition_penalty.unwrap_or(raw.repetition_penalty),
            presence_penalty: self.presence_penalty.unwrap_or(raw.presence_penalty),
            frequency_penalty: self.frequency_penalty.unwrap_or(raw.frequency_penalty),
            logprobs: signed("logprobs", self.logprobs, raw.logprobs)?,
            prompt_logprobs: self.prompt_logprobs,
            ignore_eos: self.ignore_eos,
            keep_stop: self.keep_stop,
            keep_special_tokens: self.keep_special_tokens,
            stream: !self.single_event,
            has_seed: self.seed.is_some(),
            seed: self.seed.unwrap_or(0),
            stop_strings: stop_pointers.as_ptr(),
            stop_string_count: stop_pointers.len(),
            stop_tokens: self.stop_tokens.as_ptr(),
            stop_token_count: self.stop_tokens.len(),
            allowed_tokens: self.allowed_tokens.as_ptr(),
            allowed_token_count: self.allowed_tokens.len(),
            logit_bias: biases.as_ptr(),
            logit_bias_count: biases.len(),
            format,
            format_text: format_text
                .as_ref()
                .map_or(ptr::null(), |text| text.as_ptr()),
            cache_salt: salt.as_ptr(),
            adapter: adapter.as_ptr(),
            priority: self.priority,
            deadline_ms: signed("deadline", deadline_ms, 0)?,
            ..raw
        };
        let chat;
        match &self.prompt {
            Prompt::Text(text) => (raw.text, raw.text_size) = (text.as_ptr().cast(), text.len()),
            Prompt::Tokens(ids) => (raw.tokens, raw.token_count) = (ids.as_ptr(), ids.len()),
            Prompt::Chat(json) => {
                chat = c_string("chat_json", json)?;
                raw.chat_json = chat.as_ptr();
            }
        }
        submit(&raw)
    }
}

/// `text` as the inside of a JSON string.
fn escape(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        match character {
            '"' | '\\' | '\0'..' ' => escaped += &format!("\\u{:04x}", u32::from(character)),
            _ => escaped.push(character),
        }
    }
    escaped
}
