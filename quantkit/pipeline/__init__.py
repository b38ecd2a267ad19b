"""One file for each verb, which reads as its stages, and the stages that several verbs share."""
