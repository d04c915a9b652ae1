/* Telling an Example that lacks the wanted features from another message.

   Protobuf skips unknown fields, so almost any message parses as an Example that holds nothing. A payload passes
   here if it holds one feature with a plain name, or else has nothing in it that an Example could not have. */
#include "schema.h"
#include "wire.h"

/* The signs that each `judge_` function returns: a feature is held, or there is something that no Example has. */
enum { HOLDS = 1, ODD = 2 };

static int judge_list(Bytes list, Kind kind) {
    int signs = list.at == list.end ? HOLDS : 0;
    for (Field run; list.at < list.end;) {
        if (!read_field(&list, &run, 0)) return ODD;
        bool known = run.tag == TAG(1, DELIMITED) || (kind == FLOAT && run.tag == TAG(1, FIXED32)) ||
                     (kind == INT64 && run.tag == TAG(1, VARINT));
        signs |= known ? HOLDS : ODD;
    }
    return signs;
}

static int judge_feature(Bytes feature) {
    int signs = 0;
    for (Field list; feature.at < feature.end;) {
        if (!read_field(&feature, &list, 0)) return ODD;
        bool known = (list.tag & 7) == DELIMITED && list.tag >> 3 <= INT64;
        signs |= known ? judge_list(list.body, (Kind)(list.tag >> 3)) : ODD;
    }
    return signs;
}

/* A message whose one field is repeated: a map, or a feature list. */
static int judge_each(Bytes message, int (*judge)(Bytes)) {
    int signs = 0;
    for (Field field; message.at < message.end;) {
        if (!read_field(&message, &field, 0)) return ODD;
        if (!(signs & HOLDS)) signs |= field.tag == TAG(1, DELIMITED) ? judge(field.body) : ODD;
    }
    return signs;
}

static int judge_steps(Bytes steps) { return judge_each(steps, judge_feature); }

/* Plain text may parse as a message by chance, but has none of the control bytes that small tags and lengths are. */
static bool is_nested_message(Bytes key) {
    bool has_control = false;
    for (const uint8_t *at = key.at; at < key.end; at++) has_control |= *at < ' ';
    for (Field field; has_control && key.at < key.end;)
        if (!read_field(&key, &field, 0)) return false;
    return has_control;
}

static int judge_entry(Bytes entry, int (*judge_value)(Bytes)) {
    int signs = entry.at == entry.end ? ODD : 0;
    Bytes key = {entry.at, entry.at};
    for (Field field; entry.at < entry.end;) {
        if (!read_field(&entry, &field, 0)) return ODD;
        if (field.tag == TAG(1, DELIMITED))
            key = field.body;
        else
            signs |= field.tag == TAG(2, DELIMITED) ? judge_value(field.body) : ODD;
    }
    if (is_nested_message(key)) return ODD;
    return size_of(key) || signs == ODD ? signs : 0; /* a feature with no name shows nothing either way */
}

static int judge_context_entry(Bytes entry) { return judge_entry(entry, judge_feature); }
static int judge_list_entry(Bytes entry) { return judge_entry(entry, judge_steps); }

bool is_foreign(Bytes payload) {
    int signs = 0;
    for (Field field; payload.at < payload.end;) {
        if (!read_field(&payload, &field, 0)) return true;
        if (field.tag == TAG(1, DELIMITED))
            signs |= judge_each(field.body, judge_context_entry);
        else
            signs |= field.tag == TAG(2, DELIMITED) ? judge_each(field.body, judge_list_entry) : ODD;
    }
    return signs == ODD;
}
